from harness import cli


def test_command_line():
    assert cli("expand", "n[1-2]", "m").stdout == "n1\nn2\nm\n"
    assert cli("expand", "").stdout == ""
    assert cli("compress", "n1", "n[2-3]").stdout == "n[1-3]\n"
    assert cli("compress", input="\ufeffn1\r\nn2 n3\n\n").stdout == "n[1-3]\n"
    assert cli("expand", env={"SLURM_JOB_ID": 1, "SLURM_JOB_NODELIST": "b,a"}).stdout == "b\na\n"
    assert cli("expand", "n[1-", status=2).stdout == ""
