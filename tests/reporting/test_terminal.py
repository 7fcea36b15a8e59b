import re

import pytest

from swift_megatron.reporting.terminal import Terminal

VALUES = {"loss": 0.693147, "grad_norm": 1.5, "tokens_per_second": 1234.5}


@pytest.fixture
def open_terminal(monkeypatch):
    def open_terminal(tty):
        monkeypatch.delenv("TTY_INTERACTIVE", raising=False)
        for name, value in {"TTY_COMPATIBLE": str(int(tty)), "TERM": "xterm", "COLUMNS": "80"}.items():
            monkeypatch.setenv(name, value)
        return Terminal()

    return open_terminal


def test_a_pipe_gets_one_plain_line_per_log_line(open_terminal, capsys):
    terminal = open_terminal(tty=False)
    terminal.start(10, 0)
    terminal.advance(4)
    terminal.show(5, VALUES | {"eval_loss": 0.25})
    terminal.close()
    training, evaluation = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"step 5/10  loss 0.6931  grad_norm 1.5  1,234 tokens/s  \d+s left", training)
    assert evaluation == "step 5/10  eval_loss 0.25"


def test_each_validation_dataset_gets_a_line(open_terminal, capsys):
    terminal = open_terminal(tty=False)
    terminal.start(10, 0)
    terminal.show(5, {"eval_loss": 2, "eval_a_loss": 1, "eval_a_kl": 0, "eval_a_b_loss": 3}, ["a", "a_b"])
    lines = ["eval_loss 2", "eval_a_loss 1  eval_a_kl 0", "eval_a_b_loss 3"]
    assert capsys.readouterr().out.splitlines() == [f"step 5/10  {line}" for line in lines]


def test_the_bar_shows_loss_speed_and_time_left_in_80_columns(open_terminal, capsys):
    terminal = open_terminal(tty=True)
    terminal.start(1000, 3)
    terminal.show(500, VALUES | {"reward": 0.123456, "eval_loss": 0.25})
    terminal.advance(501)
    terminal.close()
    screen = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", capsys.readouterr().out)
    assert re.search(r"501/1000 [━╸╺ ]+ loss 0.6931  reward 0.1235  1,234 tokens/s \d+s left\n", screen)
    assert "step 500/1000  eval_loss 0.25" in screen


@pytest.mark.parametrize("tty", [False, True])
def test_text_is_never_markup_or_an_escape_sequence(open_terminal, capsys, tty):
    text = "[bold]a[/x] :owl: {0} \x1b]0;title"
    terminal = open_terminal(tty)
    terminal.summary(text, {text: text}, [text])
    terminal.start(1, 0)
    terminal.say(text)
    terminal.warn(text)
    terminal.show(1, {f"eval_{text}": 1.0})
    terminal.close()
    assert capsys.readouterr().out.count(r"[bold]a[/x] :owl: {0} \x1b]0;title") == 7
