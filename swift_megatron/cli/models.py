"""`megatron models`: which of transformers' causal LMs train here, and in which way."""

import fnmatch
from pathlib import Path

from swift_megatron.cli.main import show
from swift_megatron.cli.options import OptionParser
from swift_megatron.errors import ConfigError
from swift_megatron.plugins.loader import load_plugins
from swift_megatron.utils.quiet import ignore_megatron_warnings
from swift_megatron.verify.survey_table import around_table, table, totals, write_table
from swift_megatron.verify.type_configs import causal_lm_types


def build_parser() -> OptionParser:
    parser = OptionParser("models")
    parser.usage = "%(prog)s [TYPE ...] [options]"
    add = parser.add_argument
    add("types", nargs="*", metavar="TYPE", help="a model_type, or a pattern such as 'qwen*' (default: all)")
    add("--write", type=Path, metavar="PAGE", help="put the table between the marks in this Markdown page")
    add("--external_plugins", nargs="+", default=[], metavar="FILE", help="Python files that register families")
    return parser


def main(argv: list[str]) -> int:
    options = build_parser().parse_args(argv)
    if options.write:
        around_table(options.write)
    ignore_megatron_warnings()
    load_plugins(options.external_plugins)
    types = _chosen(options.types)
    import torch.distributed as dist
    import transformers

    from swift_megatron.parallel.layout import Layout
    from swift_megatron.parallel.topology import join_ranks
    from swift_megatron.verify.survey import try_type

    topology, outcomes = join_ranks(Layout(), timeout_seconds=600), []
    for model_type in types:
        outcomes.append(try_type(model_type, topology))
        show(str(outcomes[-1]))
    dist.destroy_process_group()
    summary = totals(outcomes, transformers.__version__)
    show(summary)
    if options.write:
        write_table(options.write, f"{summary}\n\n{table(outcomes)}")
    return int(any(each.kind == "wrong" for each in outcomes))


def _chosen(patterns: list[str]) -> list[str]:
    known = causal_lm_types()
    for pattern in patterns:
        if not fnmatch.filter(known, pattern):
            raise ConfigError(
                f"{pattern} is no causal-LM type of the installed transformers. Give the model_type in a model's "
                "config.json; for a vision-language model, that in its text_config."
            )
    return [name for name in known if not patterns or any(fnmatch.fnmatch(name, each) for each in patterns)]
