"""`megatron export`."""

import argparse
import importlib.util
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from pydantic import TypeAdapter

from swift_megatron.cli.main import COMMANDS, show
from swift_megatron.config import TrainConfig
from swift_megatron.config.groups.training import LayoutFlags
from swift_megatron.config.wording import nearest_flag
from swift_megatron.errors import ConfigError, ModelError, RunError
from swift_megatron.launch.schedulers import leaves_to_first_task
from swift_megatron.reporting.startup import waiting_for
from swift_megatron.utils.quiet import ignore_megatron_warnings

_LAYOUT = [name for name in LayoutFlags.model_fields if "parallel" in name or "pipeline" in name]
# The mean difference allowed when every weight is copied, and when weights are rounded to 16 bits on the way.
_EXACT, _ROUNDED = 1e-3, 0.1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `megatron export --help`.")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="megatron export", description=COMMANDS["export"][1], allow_abbrev=False)

    def boolean(word: str) -> bool:
        return TypeAdapter(bool).validate_python(word)

    def switch(name: str, text: str) -> None:
        parser.add_argument(f"--{name}", nargs="?", const=True, type=boolean, metavar="BOOL", help=text)

    parser.add_argument("--model", help="Hugging Face folder or hub id; by default an adapter's own base model")
    parser.add_argument("--mcore_model", "--load", help="checkpoint, run folder or --to_mcore export")
    parser.add_argument(
        "--adapters", "--mcore_adapter", "--mcore_adapters", "--adapter_load", help="LoRA checkpoint or PEFT folder"
    )
    parser.add_argument("--output_dir", "--save", help="default: the source's name with -hf or -mcore")
    parser.add_argument(
        "--torch_dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: the model's own, or that of an adapter's run",
    )
    parser.add_argument("--rope_scaling", help="as in training; default: that of an adapter's run")
    parser.add_argument("--max_model_len", type=int, help="context length from which --rope_scaling takes its factor")
    switch("to_hf", "write safetensors that transformers or PEFT loads; default for --adapters and --mcore_model")
    switch("to_mcore", "write Megatron shards for --mcore_model or --mcore_adapter")
    switch("merge_lora", "add the adapter into the weights; default: true unless --to_mcore")
    switch("test_convert_precision", "compare Megatron's and transformers' outputs afterwards")
    switch("exist_ok", "replace the model in an --output_dir that is not empty")
    switch("trust_remote_code", "allow code that ships with the model or tokenizer to run")
    for name in (*_LAYOUT, "use_hf", "mtp_num_layers"):
        parser.add_argument(f"--{name}", nargs="?", const="true", help=argparse.SUPPRESS)
    return parser


def main(argv: Sequence[str]) -> int:
    parser = build_parser()
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        nearest = nearest_flag(unknown[0].lstrip("-"), vars(args))
        raise ConfigError(f"{unknown[0]} is not a flag of `megatron export`.{nearest}")
    if args.to_hf is None and not args.to_mcore and (args.adapters or args.mcore_model):
        args.to_hf = True
    if bool(args.to_hf) == bool(args.to_mcore) and (args.to_hf or not args.merge_lora):
        raise ConfigError("Give one of --to_hf true and --to_mcore true.")
    if not (args.model or args.mcore_model or args.adapters):
        raise ConfigError("There is nothing to export. Give --model, --mcore_model or --adapters.")
    if args.merge_lora and not args.adapters and not args.to_hf:
        raise ConfigError("--merge_lora true needs an adapter. Give --adapters or --mcore_adapter.")
    # Under the user's own torchrun, one rank does the work.
    if leaves_to_first_task("export") or int(os.environ.get("RANK", 0)):
        return 0
    if given := [f"--{name}" for name in _LAYOUT if getattr(args, name)]:
        print(f"Note: {', '.join(given)}: no effect: an export runs on one process and loads in any layout.")
    if args.mtp_num_layers:
        print("Note: --mtp_num_layers: no effect: every multi-token-prediction layer of the source is exported.")
    if args.model and args.mcore_model:
        print("Note: --model: no effect: --mcore_model holds its own config and tokenizer.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    ignore_megatron_warnings()
    _export(args)
    return 0


def _export(args: argparse.Namespace) -> None:
    from swift_megatron.models.files.locate import find_adapter, find_model
    from swift_megatron.models.lora.adapter import Adapter

    adapter = find_adapter(args.adapters, "--adapters") if args.adapters else None
    model = args.mcore_model or args.model
    if adapter and not model:
        Adapter.read(adapter, "--adapters")
        model = json.loads((adapter / "adapter_config.json").read_bytes()).get("base_model_name_or_path")
        if not model:
            raise ConfigError(f"{adapter} does not name its base model. Give --model.")
    folder = find_model(model, "--mcore_model" if args.mcore_model else "--model", weights=False)
    merge = bool(adapter) and (not args.to_mcore if args.merge_lora is None else args.merge_lora)
    output = _output_folder(args, args.adapters or model, [adapter or folder, folder])
    if args.test_convert_precision:
        _check_comparable(folder, adapter, to_mcore=bool(args.to_mcore), merge=merge)
    flags = {"torch_dtype": args.torch_dtype, "trust_remote_code": bool(args.trust_remote_code)}
    flags |= {"rope_scaling": args.rope_scaling, "max_model_len": args.max_model_len}
    config = TrainConfig(task="sft", model=model, **flags)

    waiting_for("Importing PyTorch and Megatron-Core")
    import torch

    from swift_megatron.checkpoint.convert import ExportInput, convert
    from swift_megatron.checkpoint.precision import output_differences
    from swift_megatron.models.files.model_config import classifier_name
    from swift_megatron.parallel.layout import Layout
    from swift_megatron.parallel.topology import join_ranks

    waiting_for(f"Reading {model}")
    source, topology = ExportInput.find(config, adapter), join_ranks(Layout(), config.ddp_timeout)
    if merge and source.origin and (mismatch := source.origin.mismatch(source.source)):
        if not (args.model or args.mcore_model) or source.source.lasting_name == source.origin.model:
            raise ModelError(
                f"{mismatch} Restore that model, or give a copy of the original as --model. To merge into other "
                "weights on purpose, give them as --model from another folder."
            )
        show(f"Warning: {mismatch} The merged model is not the one that was trained.")
    scores = source.source.architecture.head == "scalar"
    if args.test_convert_precision and scores and not classifier_name(source.source.config):
        raise ConfigError(
            f"--test_convert_precision needs transformers to load the reward model, but it has no classifier of the "
            f"type {source.source.config.model_type}. Remove the flag."
        )
    waiting_for(f"Writing {output}")
    convert(source, topology, output, to_mcore=bool(args.to_mcore), merge=merge)
    show(f"Wrote {output}")
    if not args.test_convert_precision:
        return
    apart = adapter and not merge
    written = ExportInput.find(config, output) if apart else ExportInput.find(config.replace(model=str(output)), None)
    differences = output_differences(*((written, source) if args.to_mcore else (source, written)), topology)
    rounded = source.dtype != torch.float32 and (merge or args.torch_dtype)
    mean, limit = float(differences.mean()), _ROUNDED if rounded else _EXACT
    print(f"Megatron and transformers differ by {mean:.3g} a token on average, and by {differences.max():.3g} at most.")
    if not mean <= limit:
        raise RunError(f"{output} does not give its source's outputs: the mean difference is above {limit}.")


def _output_folder(args: argparse.Namespace, name: str, sources: list[Path]) -> Path:
    # A hub model's own folder is in the cache.
    beside = sources[0].resolve() if Path(name).expanduser().is_dir() else Path(name).name
    output = Path(args.output_dir or f"{beside}{'-mcore' if args.to_mcore else '-hf'}").expanduser().resolve()
    if output in [source.resolve() for source in sources] or (output / "run_state.json").exists():
        raise ConfigError(f"--output_dir {output} is a source or a run's checkpoint. Give another folder.")
    if output.is_file():
        raise ConfigError(f"--output_dir {output} is a file. Give a folder.")
    if any(output.glob("*")) and not args.exist_ok:
        raise ConfigError(f"--output_dir {output} is not empty. Give another, or --exist_ok true to write into it.")
    return output


def _check_comparable(model: Path, adapter: Path | None, *, to_mcore: bool, merge: bool) -> None:
    """transformers reads the source of --to_mcore, or the output of --to_hf with the base of an unmerged adapter."""
    from swift_megatron.models.files.description import Description
    from swift_megatron.models.files.model_config import quantization_config

    read = [model, adapter] if to_mcore else [model] if adapter and not merge else []
    for folder in filter(None, read):
        if (folder / "manifest.json").exists() and not any(folder.glob("*.safetensors")):
            raise ConfigError(f"--test_convert_precision needs {folder} in Hugging Face format. Export it first.")
    if model in read and quantization_config(Description.read(model).json("config.json")):
        raise ConfigError(f"--test_convert_precision needs {model} dequantised. Export it with --to_hf true first.")
    if adapter and read and importlib.util.find_spec("peft") is None:
        raise ConfigError("--test_convert_precision needs PEFT to run an adapter. Run `pip install peft`.")
