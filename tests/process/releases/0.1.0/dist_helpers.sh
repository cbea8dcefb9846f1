# disthelpers: shell functions for multi-node Slurm jobs. Source this file in bash, zsh or dash.
# shellcheck shell=dash
#
# The logic lives in Python; `FUNCTION --help` describes a function. Sourcing sets only names that
# start with _disthelpers.

dist_run() { _disthelpers_relay run "$@"; }
dist_each() { _disthelpers_relay each "$@"; }
dist_mpirun() { _disthelpers_relay mpirun "$@"; }
dist_doctor() { _disthelpers_relay doctor "$@"; }
container_args() { (_disthelpers_exec container-args "$@"); }
get_unused_port() { (_disthelpers_exec port "$@"); }
expand_hostlist() { (_disthelpers_exec expand "$@"); }
compress_hostlist() { (_disthelpers_exec compress "$@"); }
dist_info() { (_disthelpers_exec info "$@"); }
write_hostfile() { (_disthelpers_exec hostfile "$@"); }
init_node_info() { _disthelpers_eval node-info "$@"; }
init_dist_env() { _disthelpers_eval env "$@"; }
load_fabric_env() { _disthelpers_eval fabric "$@"; }

# run_with_retry "$CMD" [TRIES [WAIT]]
# run_with_retry [options] -- CMD ARG...
run_with_retry() {
    case ${1-} in
        -*) _disthelpers_relay retry "$@" ;;
        *) _disthelpers_retry_string "$@" ;;
    esac
}

# Becomes Python, so it needs a subshell. -E and the remembered paths keep out whatever a later
# `module load` exports; the user's command still gets all of it.
_disthelpers_exec() {
    if [ ! -x "$_disthelpers_python" ] || [ -d "$_disthelpers_python" ]; then
        printf 'disthelpers: error: found no Python at %s; %s\n' "'$_disthelpers_python'" \
            'install disthelpers with pip or set DISTHELPERS_PYTHON, then source this file again' >&2
        exit 1
    fi
    _disthelpers_export_settings
    if [ "${LD_LIBRARY_PATH-}" != "$_disthelpers_library_path" ]; then
        export DISTHELPERS_RESTORE="LD_LIBRARY_PATH${LD_LIBRARY_PATH+=$LD_LIBRARY_PATH}"
        export LD_LIBRARY_PATH="$_disthelpers_library_path"
    fi
    exec "$_disthelpers_python" -E -c 'import sys
sys.path[:1] = filter(None, [sys.argv.pop(1)])
sys.path += filter(None, sys.argv.pop(1).split(":"))
try:
    from disthelpers.__main__ import main
except (ImportError, SyntaxError, TypeError):
    sys.exit("disthelpers: error: %s is older than 3.9 or lacks disthelpers; install it with pip,"
             " or set DISTHELPERS_PYTHON" % sys.executable)
sys.exit(main())' "$_disthelpers_source" "$_disthelpers_python_path" "$@"
}

# Scripts often assign these without `export`.
_disthelpers_export_settings() {
    [ -z "${MASTER_ADDR-}" ] || export MASTER_ADDR
    [ -z "${MASTER_PORT-}" ] || export MASTER_PORT
    [ -z "${DISTHELPERS_FABRIC-}" ] || export DISTHELPERS_FABRIC
    [ -z "${DISTHELPERS_INTERFACE-}" ] || export DISTHELPERS_INTERFACE
    [ -z "${DISTHELPERS_TIMEOUT-}" ] || export DISTHELPERS_TIMEOUT
}

# Evaluates shell code. Anything else, such as help or JSON, is printed.
_disthelpers_eval() {
    local _disthelpers_output
    _disthelpers_export_settings
    _disthelpers_output=$(_disthelpers_exec "$@") || return
    case $_disthelpers_output in
        'export '* | 'unset '*) eval "$_disthelpers_output" ;;
        ?*) printf '%s\n' "$_disthelpers_output" ;;
    esac
}

# The command may be a shell function, which Python cannot call.
_disthelpers_retry_string() {
    local _disthelpers_command="${1-}" _disthelpers_tries="${2:-3}" _disthelpers_wait="${3:-4}"
    local _disthelpers_try=0 _disthelpers_status _disthelpers_words DISTHELPERS_ATTEMPT
    local _disthelpers_problem=''
    case $_disthelpers_wait in [!0-9.]* | *[!0-9.smhd]* | *.*.* | *[smhd]?*) _disthelpers_problem="WAIT is '$3'" ;; esac
    case $_disthelpers_tries in *[!0-9]*) _disthelpers_problem="TRIES is '$2'" ;; esac
    case $_disthelpers_command in *[![:space:]]*) ;; *) _disthelpers_problem='CMD is empty' ;; esac
    [ $# -le 3 ] || _disthelpers_problem="it got $# arguments"
    if [ -n "$_disthelpers_problem" ]; then
        printf 'disthelpers: error: %s; use run_with_retry "CMD" [TRIES [WAIT]], or %s\n' \
            "$_disthelpers_problem" 'run_with_retry [options] -- CMD ARG...' >&2
        return 2
    fi
    while :; do
        _disthelpers_try=$((_disthelpers_try + 1))
        export DISTHELPERS_ATTEMPT="$_disthelpers_try"
        if [ -n "${ZSH_VERSION-}" ]; then
            eval '() { emulate -L sh; _disthelpers_words=($_disthelpers_command); }
                set -- "${_disthelpers_words[@]}"'
        else
            # shellcheck disable=SC2086 # Splitting and globbing the string is the contract.
            set -- $_disthelpers_command
        fi
        "$@" && return 0
        _disthelpers_status=$?
        set -- "$1 failed on $(uname -n) with status $_disthelpers_status (try $_disthelpers_try of $_disthelpers_tries)"
        if [ "$_disthelpers_try" -ge "$_disthelpers_tries" ]; then
            printf 'disthelpers: %s; giving up\n' "$1" >&2
            return "$_disthelpers_status"
        fi
        printf 'disthelpers: %s; retrying in %s s\n' "$1" "$_disthelpers_wait" >&2
        command sleep "$_disthelpers_wait" || return "$_disthelpers_status"
    done
}

# Runs a subcommand and hands it the signals that only this shell gets (`scancel --batch`). A shell
# runs traps only between commands, hence `&` and `wait`. Afterwards each signal has its usual
# effect here, except a USR1 or USR2 without a trap, which was meant for the command.
_disthelpers_relay() {
    # dash cannot save its traps, and with job control the terminal signals the command itself.
    if [ -z "${BASH_VERSION-}${ZSH_VERSION-}" ] || [ "${-#*m}" != "$-" ]; then
        (_disthelpers_exec "$@")
        return
    fi
    local _disthelpers_signal _disthelpers_seen='' _disthelpers_status=0 _disthelpers_traps=''
    _disthelpers_supervise "$@"
    for _disthelpers_signal in USR1 USR2 HUP QUIT TERM INT; do
        case $_disthelpers_seen in *"$_disthelpers_signal"*) ;; *) continue ;; esac
        case $_disthelpers_signal:$_disthelpers_traps. in # A listed trap ends in its signal's name.
            USR?:*[G\ ]"$_disthelpers_signal"[[:cntrl:].]* | USR?:*"TRAP$_disthelpers_signal "*) ;;
            USR?:*) continue ;;
        esac
        kill -s "$_disthelpers_signal" "$(exec /bin/sh -c 'echo "$PPID"')" # $$ is wrong in a subshell.
    done
    return "$_disthelpers_status"
}

_disthelpers_supervise() {
    local _disthelpers_child='' _disthelpers_woken='' _disthelpers_next
    if [ -n "${ZSH_VERSION-}" ]; then
        setopt local_options local_traps no_monitor no_bg_nice
        # shellcheck disable=SC3045 # zsh lists no traps in $(...).
        trap | read -r -d '' _disthelpers_traps || :
    else
        # shellcheck disable=SC3045
        _disthelpers_traps=$(trap -p HUP INT QUIT TERM USR1 USR2)
    fi
    for _disthelpers_signal in HUP INT QUIT TERM USR1 USR2; do
        # shellcheck disable=SC2064
        trap "_disthelpers_woken=yes _disthelpers_seen=\$_disthelpers_seen,$_disthelpers_signal
            kill -s $_disthelpers_signal \"\$_disthelpers_child\" 2>/dev/null || :" "$_disthelpers_signal"
    done
    (trap '' USR1 USR2 && _disthelpers_exec "$@") <&0 & # These would kill Python as it starts.
    _disthelpers_child=$!
    wait "$_disthelpers_child" || _disthelpers_status=$?
    while [ "$_disthelpers_status" -gt 128 ] && [ -n "$_disthelpers_woken" ]; do
        _disthelpers_woken='' _disthelpers_next=0
        wait "$_disthelpers_child" 2>/dev/null || _disthelpers_next=$?
        # zsh tells a status only once, and then 127.
        [ "$_disthelpers_next${ZSH_VERSION:+z}" = 127z ] || _disthelpers_status=$_disthelpers_next
    done
    if [ -z "${ZSH_VERSION-}" ]; then
        trap - HUP INT QUIT TERM USR1 USR2
        eval "$_disthelpers_traps"
    fi
}

# Sets _disthelpers_python to the interpreter of the installation in the directory $1, if any.
_disthelpers_try_installation() {
    local _disthelpers_line=''
    [ -f "$1/disthelpers" ] || return 1
    IFS= read -r _disthelpers_line <"$1/disthelpers" || :
    case $_disthelpers_line in
        '#!/usr/bin/env'* | '#!/bin/'*sh) _disthelpers_python=$1/python3 ;; # A path too long for #!
        *) _disthelpers_line=${_disthelpers_line#'#!'} && _disthelpers_python=${_disthelpers_line% -*} ;;
    esac
    [ -x "$_disthelpers_python" ]
}

# Sets _disthelpers_file to the real path of the file being sourced, which is $1 in bash and zsh.
_disthelpers_find_file() {
    local _disthelpers_line _disthelpers_descriptor
    _disthelpers_file=''
    if [ -n "$1" ]; then
        _disthelpers_file=$(command readlink -f -- "$1" 2>/dev/null) || :
        return
    fi
    # dash does not tell, but it has the file open.
    for _disthelpers_descriptor in 10 11 12 13 14 15 16 17 18 19; do
        if [ -f "/proc/self/fd/$_disthelpers_descriptor" ]; then
            {
                read -r _disthelpers_line || :
                case $_disthelpers_line in
                    '# disthelpers: '*) _disthelpers_file=$(command readlink /proc/self/fd/0) || : ;;
                esac
            } <"/proc/self/fd/$_disthelpers_descriptor"
        fi
    done
}

_disthelpers_find_python() {
    local _disthelpers_file _disthelpers_script
    _disthelpers_find_file "$1"
    _disthelpers_source='' _disthelpers_python=''
    _disthelpers_python_path=${PYTHONPATH-} _disthelpers_library_path=${LD_LIBRARY_PATH-}
    if [ -f "${_disthelpers_file%/*/*}/src/disthelpers/__main__.py" ]; then
        _disthelpers_source=${_disthelpers_file%/*/*}/src
    fi
    if [ -n "${DISTHELPERS_PYTHON-}" ]; then
        _disthelpers_python=$(command -v -- "$DISTHELPERS_PYTHON") || _disthelpers_python=$DISTHELPERS_PYTHON
    elif [ -n "$_disthelpers_source" ] && [ -x "${_disthelpers_source%/*}/.venv/bin/python" ]; then
        _disthelpers_python=${_disthelpers_source%/*}/.venv/bin/python
    elif [ -z "$_disthelpers_file" ] || ! _disthelpers_try_installation "${_disthelpers_file%/*}"; then
        # After pipx, only the console script knows the interpreter.
        if ! _disthelpers_script=$(command readlink -f -- "$(command -v disthelpers)" 2>/dev/null) ||
            ! _disthelpers_try_installation "${_disthelpers_script%/*}"; then
            _disthelpers_python=$(command -v python3) || _disthelpers_python=python3
        fi
    fi
    case $_disthelpers_python in
        /*) ;;
        */*) _disthelpers_python=$PWD/$_disthelpers_python ;;
    esac
}

if [ -n "${ZSH_VERSION-}" ]; then
    eval '_disthelpers_find_python "${(%):-%x}"'
else
    # shellcheck disable=SC3028 # Without an index it is the first element, and empty in dash.
    _disthelpers_find_python "${BASH_SOURCE-}"
fi
