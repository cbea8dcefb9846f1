"""The messages, their encoding, and who gets through the handshake."""

import hmac
import selectors
import socket
import threading
from contextlib import ExitStack, closing, suppress

import pytest
from harness import DEADLINE, wait_until
from hypothesis import example, given
from hypothesis import strategies as st
from strategies import awkward_text

from disthelpers import DistHelpersError
from disthelpers.launch.containers.request import Container, Mount
from disthelpers.launch.coordinator.listener import Listener, listen_on_any
from disthelpers.launch.diagnosis.evidence import Process, ProcessExit
from disthelpers.launch.protocol import frames, handshake, messages, sealing
from disthelpers.launch.protocol.dialer import Dialer
from disthelpers.rendezvous.head import Endpoint


def spec_with(text):
    return messages.LaunchSpec(
        id="1",
        job_id=None,
        task=messages.RunMpi([text]),
        command=[text],
        directory=text,
        hosts="n[1-2]",
        slots="1(x2)",
        gpus="0(x2)",
        first_hosts=["n1", "n2"],
        default_variables={"type": text},
        carried_variables={},
        variables={"A": None},
        container=Container("image", None, [Mount(text, "/b")], "/", {}, []),
        output=messages.OutputOptions(),
        grace=messages.Grace(1.5, 2),
        cpus="0",
        uncounted_hosts=["n2"],
        earlier_ids=[],
    )


any_message = st.one_of(
    st.builds(spec_with, awkward_text),
    st.builds(messages.Output, st.sampled_from([1, 2]), st.binary()),
    st.builds(messages.Notice, st.just("warning"), awkward_text),
    st.just(messages.Probe({"n1": Endpoint("::1", 1)}, 2.5)),
    st.just(
        messages.Exited(
            ProcessExit(Process("rank 1", 1), "n1", 7, 1.0, None, ["\udcff"], False, [], [])
        )
    ),
    st.just(messages.Done()),
)


@given(st.lists(any_message, max_size=5), st.integers(1, 300))
def test_messages_arrive_typed_and_whole_however_the_bytes_are_cut(sent, size):
    data, buffer, received = b"".join(map(frames.encode, sent)), bytearray(), []
    for start in range(0, len(data), size):
        buffer += data[start : start + size]
        received += frames.decode(buffer)
    assert (received, buffer) == (sent, b"")


@pytest.mark.parametrize(
    "payload",
    [b"[]", b'{"=": "Mount", "source": "", "target": ""}', b'{"=": "Stop"}', b'{"=": "Popen"}'],
)
def test_what_is_no_message_is_refused(payload):
    with pytest.raises(frames.ProtocolError):
        frames.decode(bytearray(len(payload).to_bytes(4, "big") + b"\0" + payload))


def test_an_oversized_frame_is_refused_before_it_has_arrived():
    with pytest.raises(frames.ProtocolError):
        frames.decode(bytearray(b"\x7f\0\0\0\1"))


def test_every_message_is_described():
    text = messages.__doc__
    for kind in messages.Message.__subclasses__():
        assert kind.__doc__ or kind.__name__ in text, kind


@given(st.text(min_size=1, max_size=99), st.binary())
@example("x" * 64, b"")
@example("x" * 65, b"")
def test_a_proof_is_an_hmac(secret, challenges):
    expected = hmac.digest(secret.encode(), b"agent" + challenges, "sha256")
    assert handshake.proof(secret, handshake.AGENT, challenges) == expected


@pytest.fixture
def listener():
    """A listener with room for four handshakes. Its `admitted` lists who got through."""
    selector, admitted, finished = selectors.DefaultSelector(), [], threading.Event()
    listener = Listener(selector, listen_on_any(None), handshake.new_secret(), 4, admitted.append)
    listener.admitted = admitted

    def serve():
        while not finished.is_set():
            for key, _ in selector.select(0.01):
                key.data()

    thread = threading.Thread(target=serve)
    thread.start()
    yield listener
    finished.set()
    thread.join()
    for end in (listener, selector, *admitted):
        end.close()


def dialer(port, secret):
    return Dialer("127.0.0.1", port, secret)


def everything_until_it_hangs_up(end):
    received = b""
    with suppress(ConnectionResetError):
        while data := end.recv(4096):
            received += data
    return received


def test_strangers_get_nothing_and_keep_no_agent_out(listener):
    with ExitStack() as stack:

        def stranger():
            address = "127.0.0.1", listener.port
            return stack.enter_context(socket.create_connection(address, DEADLINE))

        for _ in range(20):  # These say nothing, and are more than there is room for.
            stranger()
        for junk in (b"GET / HTTP/1.0\r\n\r\n" * 10, frames.encode(messages.Hello("n1")) * 9):
            (end := stranger()).sendall(junk)
            assert len(everything_until_it_hangs_up(end)) <= 2 * handshake.SIZE
        (mirror := stranger()).sendall(handshake.new_challenge())
        mirror.sendall(mirror.recv(2 * handshake.SIZE)[handshake.SIZE :])  # The listener's proof.
        assert everything_until_it_hangs_up(mirror) == b""
        assert not listener.admitted

        with closing(dialer(listener.port, listener.secret).connect(DEADLINE)) as agent:
            agent.sendall(b"first")
            (admitted,) = wait_until(lambda: listener.admitted, "the agent")
            admitted.settimeout(DEADLINE)
            assert admitted.recv(10) == b"first"


def test_an_agent_that_is_dropped_before_its_proof_is_read_dials_again():
    def drop_the_first_caller():
        for answer in (b"", handshake.WELCOME + b"second"):
            with server.accept()[0] as caller:
                challenges = caller.recv(handshake.SIZE) + (ours := handshake.new_challenge())
                caller.sendall(ours + handshake.proof("secret", handshake.COORDINATOR, challenges))
                caller.recv(handshake.SIZE)
                caller.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=drop_the_first_caller, daemon=True).start()
        with closing(dialer(server.getsockname()[1], "secret").connect(DEADLINE)) as end:
            assert end.recv(10) == b"second"


def test_an_agent_tells_a_stranger_nothing(listener):
    with pytest.raises(DistHelpersError, match="does not know the launch's secret"):
        dialer(listener.port, "another launch's").connect(DEADLINE)
    assert not listener.admitted


def test_an_agent_says_why_it_cannot_connect():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        with pytest.raises(DistHelpersError, match=f"127.0.0.1, TCP port {port}: no answer within"):
            dialer(port, "secret").connect(0.2)
    with pytest.raises(DistHelpersError, match="Connection refused"):
        dialer(port, "secret").connect(DEADLINE)


def test_a_port_range_that_is_used_up_is_named(listener):
    taken = range(listener.port, listener.port + 1)
    with pytest.raises(DistHelpersError, match=f"no free TCP port in {taken[0]}-{taken[0]}"):
        listen_on_any(taken)


def test_a_sealed_spec_shows_no_value_and_opens_only_with_the_secret():
    spec = spec_with("hunter2").replace(
        task=messages.RunOnce(),
        service=messages.Service("ray", "", None, 1.0, secret="hunter2"),
        **dict.fromkeys(["hosts", "job_id"], "n1"),
        first_hosts=["n1"],
    )
    sealed = sealing.seal(spec, "secret")
    assert b"hunter2" not in frames.encode(sealed) + bytes.fromhex(sealed.sealed)
    assert sealed != sealing.seal(spec, "secret")
    assert frames.encode(sealing.unseal(sealed, "secret")) == frames.encode(spec)
    with pytest.raises(frames.ProtocolError):
        sealing.unseal(sealed, "another")
