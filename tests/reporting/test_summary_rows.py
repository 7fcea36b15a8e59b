from swift_megatron.reporting.terminal import Terminal


def test_in_a_pipe_the_later_lines_of_a_row_stand_under_its_first(monkeypatch, capsys):
    monkeypatch.setenv("TTY_INTERACTIVE", "0")
    Terminal().summary("sft", {"Data": "kept 2\n  Dropped 1", "Layout": "DP 1"}, [])
    assert capsys.readouterr().out.splitlines()[1:] == ["  Data    kept 2", "            Dropped 1", "  Layout  DP 1"]
