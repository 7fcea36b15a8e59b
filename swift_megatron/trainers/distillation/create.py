"""Chooses a run's teacher."""

from swift_megatron.tasks.setup import Setup
from swift_megatron.trainers.distillation.local_teacher import LocalTeacher
from swift_megatron.trainers.distillation.server_teacher import ServerTeacher
from swift_megatron.trainers.distillation.teacher import Teacher


def create_teacher(setup: Setup) -> Teacher | None:
    if setup.config.teacher_model_server:
        return ServerTeacher(setup)
    return LocalTeacher(setup) if "teacher" in setup.config.roles else None
