"""How a run's completions are sampled, and what ends them."""

import numpy as np

from swift_megatron.data.tokenize.stop_words import StopWords
from swift_megatron.models.files.description import GENERATION_CONFIG
from swift_megatron.models.routed_layers import RoutedLayers
from swift_megatron.models.source import ModelSource
from swift_megatron.rollout.engines.interface import SamplingParams
from swift_megatron.tasks.setup import Setup


def sampling_params(setup: Setup) -> SamplingParams:
    config, added = setup.config, setup.tokenizer.get_added_vocab()
    # A stop word that is one added token is an end token too, which every sampler acts on at once.
    end_ids = {*end_tokens(setup), *(added[word] for word in config.stop_words if word in added)}
    return SamplingParams(
        max_tokens=config.max_completion_length,
        eos_ids=tuple(sorted(end_ids)),
        vocab_size=len(setup.tokenizer),
        temperature=config.temperature,
        top_k=config.top_k,
        top_p=config.top_p,
        repetition_penalty=config.repetition_penalty,
        stop_length=StopWords(setup.tokenizer, config.stop_words) if config.stop_words else None,
        routing=RoutedLayers.of(setup.source.architecture) if config.router_replay_mode == "R3" else None,
        banned_ids=banned_ids(setup.source),
    )


def banned_ids(source: ModelSource) -> tuple[int, ...]:
    """A sampled placeholder would stand for an image that is not there. To vLLM, so does Gemma 3's opening token."""
    if not source.architecture.vision:
        return ()
    names = ("image_token_id", "video_token_id", "audio_token_id", "boi_token_index")
    ids = {getattr(source.config, name, None) for name in names}
    return tuple(sorted(each for each in ids if each is not None and each < source.architecture.vocab_size))


def end_tokens(setup: Setup) -> tuple[int, ...]:
    declared = [setup.tokenizer.eos_token_id, getattr(setup.source.architecture.hf_config, "eos_token_id", None)]
    source = setup.source
    for description in (source.description, *([source.adapter.description] if source.adapter else [])):
        declared.append(description.json(GENERATION_CONFIG).get("eos_token_id"))
    # A base model often declares only its end of text, while SFT teaches it the template's end of turn.
    declared.append(setup.tokenizer.trained_end_token_ids)
    return tuple(sorted({int(token) for ids in declared if ids is not None for token in np.atleast_1d(ids)}))
