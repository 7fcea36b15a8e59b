"""Which layers a small copy of a model keeps, and its config's keys for just those."""

import bisect
import itertools
import re
from typing import Any

Keys = dict[str, Any]

_COUNTS = (
    "num_layers_per_stack", "num_layers", "num_hidden_layers", "n_layer", "n_layers", "decoder_layers",
    "num_decoder_layers", "num_blocks", "depth",
)  # fmt: skip
_OTHER_COUNTS = ("encoder_layers", "num_encoder_layers")
# Lists of some layers' indices.
_INDICES = re.compile(
    r".*_layer_ind(ices|exes)|.*_(layer_ids|idxs|indexes)|(mlp_only|moe|index|cross_attention)_layers"
)
_COUNTED_FROM_ONE = "ple_layer_ids"
# For each layer, the index of the layer that it reads.
_SOURCES = "kv_source_layers"
# Counts of the first layers, and of the last, which differ from the others.
_FIRST = re.compile(r"first_k_dense_replace|num_dense_layers|max_window_layers|num_hash_layers|moe_layer_start_index")
_LAST = "num_kv_shared_layers"
_PERIOD = re.compile(
    r".*(_layer_period|_every_n_layers|_layer_interval|_attention_interval|sliding_window_pattern)"
    r"|decoder_sparse_step|moe_layer_freq|interleave_moe_layer_step|layer_group_size"
)
_NOT_BY_LAYER = re.compile(r".*(token|_factor|_section|multipliers|_limit|_cycles|_shape|mtp_).*|architectures")
# A list with more values than this gives each layer a number, not a kind.
_MOST_KINDS = 5


def keep_few_layers(keys: Keys, least: int) -> Keys:
    """Keep the first layer of each kind, the last layer, the layers that those read, and `least` in all."""
    count = next((keys[name] for name in _COUNTS if keys.get(name)), len(keys.get("layers_block_type") or ()))
    if 0 < count <= least:
        return keys
    if special := _LOOPED.get(keys.get("model_type", "")):
        return keys | special(keys)
    indices = {name: value for name, value in keys.items() if _INDICES.fullmatch(name) and isinstance(value, list)}
    bases = {name: int(name == _COUNTED_FROM_ONE) for name in indices}
    indices = {name: [index - bases[name] for index in each] for name, each in indices.items()}
    by_layer = {
        name: value
        for name, value in keys.items()
        if isinstance(value, list | tuple) and len(value) >= count > 0 and name not in indices
        if not _NOT_BY_LAYER.fullmatch(name) or name.endswith("_list")
    }
    overrides = {int(index): value for index, value in (keys.get("per_layer_config") or {}).items()}
    bounds = {name: value for name, value in keys.items() if _FIRST.fullmatch(name) and isinstance(value, int)}
    shared_from = count - (keys.get(_LAST) or 0)
    sources = by_layer.pop(_SOURCES, range(count))

    def kind(index: int) -> str:
        listed = [values[index] for values in by_layer.values() if len(set(map(str, values))) <= _MOST_KINDS]
        member = [index in each for each in indices.values()]
        before = [index < bound for bound in (*bounds.values(), shared_from)]
        return str((listed, member, before, sorted(overrides.get(index, ())), sources[index] == index))

    firsts = {kind(index): index for index in reversed(range(count))}
    chosen = {*firsts.values(), *range(count)[-1:]}
    chosen |= {sources[index] for index in chosen}
    if "hybrid" in by_layer.get("layers_block_type", ()):
        # These layers take turns at a few shared blocks.
        hybrid = [index for index in range(count) if keys["layers_block_type"][index] == "hybrid"]
        chosen |= set(hybrid[: keys.get("num_mem_blocks", 1) + 1])
    spare = (index for index in range(count) if index not in chosen and sources[index] == index)
    kept = sorted([*chosen, *itertools.islice(spare, max(0, least - len(chosen)))])

    small = dict(keys)
    small |= {name: len(kept) for name in _COUNTS if keys.get(name) == count}
    small |= {name: min(keys[name], len(kept)) for name in _OTHER_COUNTS if keys.get(name)}
    small |= {name: [values[index] for index in kept] for name, values in by_layer.items()}
    for name, each in indices.items():
        small[name] = [kept.index(index) + bases[name] for index in each if index in kept]
    small |= {name: bisect.bisect_left(kept, bound) for name, bound in bounds.items()}
    for name, value in keys.items():
        if type(value) is int and _PERIOD.fullmatch(name):
            small[name] = min(value, 2)
        elif type(value) is int and name.endswith("_layer_offset"):
            small[name] = value % 2
    if keys.get(_SOURCES):
        small[_SOURCES] = [kept.index(sources[index]) for index in kept]
    if keys.get(_LAST):
        small[_LAST] = sum(index >= shared_from for index in kept)
    if keys.get("moe_layer_end_index", -1) >= 0:
        small["moe_layer_end_index"] = bisect.bisect_right(kept, keys["moe_layer_end_index"]) - 1
    if overrides:
        small["per_layer_config"] = {new: overrides[old] for new, old in enumerate(kept) if old in overrides}
    if "attention_types" in keys:
        small["attention_types"] = [[small["attention_layers"], 1]]
    if keys.get("num_layers_per_stack"):
        small["num_hidden_layers"] = len(kept) * min(keys["H_cycles"], 2) * (min(keys["L_cycles"], 2) + 1)
    return small


def _dory(keys: Keys) -> Keys:
    """Its config counts attention and the MLP as a layer each."""
    kinds = itertools.islice(itertools.cycle(dict.fromkeys(keys["layer_types"][::2])), 4)
    counts = {"num_hidden_layers": 8, "n_input_layers": 2, "n_recurrent_layers": 4, "n_output_layers": 2}
    return counts | {"layer_types": [block for kind in kinds for block in (kind, "mlp")]}


def _inkling_loop(keys: Keys) -> Keys:
    """Its loop starts and ends with a block of layers."""
    small = keep_few_layers(keys | {"model_type": ""}, 6)
    return small | {
        "model_type": keys["model_type"],
        "n_layers_per_attn_res_block": 2,
        "loop_layer_index_start": 2,
        "loop_layer_index_end": 4,
    }


_LOOPED = {"dory": _dory, "inkling2_loop_text": _inkling_loop}
