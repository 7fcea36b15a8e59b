import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
EXTRAS = ("te", "fla", "vllm", "math", "vision", "test")


def requirements(name: str) -> list[str]:
    lines = (ROOT / "requirements" / f"{name}.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


setup(
    name="swift-megatron",
    version=re.findall(r'__version__ = "(.+)"', (ROOT / "swift_megatron/version.py").read_text(encoding="utf-8"))[0],
    description="SFT, DPO, KTO, reward models, GRPO, PPO, distillation and classifiers on Megatron-Core",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    packages=find_packages(include=["swift_megatron*"]),
    package_data={"": ["py.typed", "*.css"]},
    install_requires=requirements("runtime"),
    extras_require={name: requirements(name) for name in EXTRAS},
    entry_points={"console_scripts": ["megatron = swift_megatron.cli.main:main"]},
)
