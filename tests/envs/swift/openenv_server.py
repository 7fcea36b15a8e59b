"""A guessing game on a real OpenEnv server. Writes its port to the file that it is given, and serves on loopback."""

import socket
import sys
from pathlib import Path

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

OPEN = set()


class Guess(Action):
    number: int


class Hint(Observation):
    hint: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, secret=0):
        self.secret = secret
        OPEN.add(self)
        return Hint(hint="guess")

    def step(self, action, timeout_s=None):
        if action.number == 13:
            raise ValueError("unlucky")
        miss = action.number - self.secret
        return Hint(hint="lower" if miss > 0 else "higher", reward=-abs(miss) / 10 if miss else 1.0, done=not miss)

    @property
    def state(self):
        return State()

    def close(self):
        OPEN.discard(self)


app = create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=3)
app.get("/open")(lambda: len(OPEN))
listener = socket.create_server(("127.0.0.1", 0))
Path(sys.argv[1]).write_text(str(listener.getsockname()[1]))
uvicorn.Server(uvicorn.Config(app, log_level="critical", ws_ping_interval=0.2, ws_ping_timeout=3)).run([listener])
