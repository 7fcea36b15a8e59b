import pytest

from tests.slurm.daemons import Slurm, is_installed


@pytest.fixture(scope="session")
def _daemons(tmp_path_factory):
    if not is_installed():
        pytest.skip("It needs Debian's slurmctld, slurmd, slurm-client and munge.")
    slurm = Slurm(tmp_path_factory.mktemp("slurm"))
    try:
        slurm.start()
        yield slurm
    finally:
        slurm.stop()


@pytest.fixture
def slurm(_daemons):
    yield _daemons
    _daemons.cancel_jobs()
