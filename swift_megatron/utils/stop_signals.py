"""The signals that ask a run to save and stop."""

import signal
import threading


def stop_signals() -> list[signal.Signals]:
    """Those that this thread may handle. Python delivers signals to the main thread only."""
    if threading.current_thread() is not threading.main_thread():
        return []
    # `nohup` has SIGHUP ignored, and a user's script may have its own use for these two.
    unclaimed = [number for number in (signal.SIGHUP, signal.SIGUSR1) if signal.getsignal(number) == signal.SIG_DFL]
    return [signal.SIGTERM, signal.SIGINT, *unclaimed]
