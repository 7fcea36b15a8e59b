"""What is trained of a tower and at which rate, how often it runs, and what is saved of it."""

import json
import shutil
from collections import Counter

import pytest
import torch
from peft import PeftModel
from transformers import AutoProcessor

from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.models.vision.tower import Tower
from swift_megatron.tasks.setup import Setup
from tests.checkpoint import support as checkpoints
from tests.models.files.support import stored
from tests.models.support import run
from tests.mtp.ranks import export
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_run, assert_same_tensors, make_config, ranks_needed, trace_on_rank, train
from tests.vision.support import FAMILIES, Oracle, draw_image

pytestmark = pytest.mark.slow
LORA = {"tuner_type": "lora", "lora_rank": 4, "lr": 1e-2}
UNFROZEN = {"freeze_vit": False, "freeze_aligner": False}


def part_of(name):
    return "vit" if "vision_model" in name else "aligner" if "connector" in name else "llm"


def changed_parts(trace):
    return {part_of(name) for name, tensor in trace.weights.items() if not tensor.equal(trace.initial[name])}


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        ({}, {"llm"}),
        ({"freeze_aligner": False}, {"llm", "aligner"}),
        ({"freeze_llm": True, "freeze_vit": False, "pp": 2, "recompute_granularity": "full"}, {"vit"}),
        ({"freeze_llm": True, "trainable_parameters": ["visual.connector"], "tp": 2}, {"aligner"}),
    ],
)
def test_only_the_unfrozen_parts_train(vision_model, image_dataset, flags, parts):
    result = run(make_config("sft", vision_model(), image_dataset(), train_iters=1, **flags))
    oracle = Oracle(vision_model())
    oracle.sft_loss(result.steps[0]).backward()
    expected = {name: each for name, each in oracle.gradients().items() if part_of(name) in parts}
    assert_same_tensors(result.trace.gradients[0], expected)
    assert changed_parts(result.trace) == parts


@pytest.mark.parametrize("flags", [{"optimizer": "sgd", "pp": 2}, {"optimizer": "muon", "tp": 2}], ids=["sgd", "muon"])
def test_each_part_has_its_own_learning_rate(vision_model, image_dataset, flags):
    config = make_config("sft", vision_model(), image_dataset(), train_iters=1, lr=0.1, **UNFROZEN, **flags)
    plain, own = train(config), train(config.replace(vit_lr=0.3, aligner_lr=0.05))
    factors = {"llm": 1, "vit": 3, "aligner": 0.5}
    assert_same_tensors(
        {name: each - own.initial[name] for name, each in own.weights.items()},
        {name: (each - plain.initial[name]) * factors[part_of(name)] for name, each in plain.weights.items()},
        tolerance=1e-3,
    )


def _counting_on_rank(config, cached=True):
    counts, encoded = Counter(), Tower._encoded

    def counted(tower, image):
        counts[image.digest] += 1
        return encoded(tower, image)

    Tower._encoded = counted
    if not cached:
        Tower.keep_features = lambda tower, other: None
    return trace_on_rank(config), counts


def counting(config, cached=True, cuda=False):
    results = run_ranks(ranks_needed(config), _counting_on_rank, config, cached, cuda=cuda)
    return results[0][0], sum((counts for _, counts in results), Counter())


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("dpo", {"tp": 2, "cp": 2, **LORA}),
        ("dpo", {"freeze_aligner": False, "sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("ppo", {}),
    ],
)
def test_a_frozen_tower_sees_each_image_once(vision_model, image_dataset, task, flags):
    config = make_config(task, vision_model(), image_dataset(task), train_iters=2, **flags)
    (trace, counts), (afresh, repeated) = counting(config), counting(config, cached=False)
    assert set(counts.values()) == {1} and min(repeated.values()) >= 2
    assert_same_run(trace, afresh)


@pytest.mark.gpu
def test_cached_features_return_to_the_card(vision_model, image_dataset):
    config = make_config("dpo", vision_model(), image_dataset("dpo"), train_iters=2, torch_dtype="bfloat16", **LORA)
    (trace, counts), (afresh, _) = counting(config, cuda=True), counting(config, cached=False, cuda=True)
    assert set(counts.values()) == {1}
    assert_same_run(trace, afresh, tolerance=0.05)


@pytest.mark.parametrize("own_reference", [False, True])
def test_a_reference_with_other_weights_keeps_its_own_features(vision_model, image_dataset, own_reference):
    flags = {"ref_model": str(vision_model(seed=1))} if own_reference else {"sync_ref_model": True, **UNFROZEN}
    flags |= {} if own_reference else {"ref_model_sync_steps": 1}
    config = make_config("dpo", vision_model(), image_dataset("dpo"), **flags)
    assert_same_run(counting(config)[0], counting(config, cached=False)[0])


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((family, flags) for family in FAMILIES for flags in (UNFROZEN, {"lora_full_vit": True})),
        ("idefics3", {"freeze_llm": True, "freeze_vit": False, "modules_to_save": ["connector"], "use_dora": True}),
    ],
)
def test_peft_loads_an_adapter_of_any_part_and_it_merges(vision_model, image_dataset, tmp_path, family, flags):
    model = vision_model(family)
    result = run(make_config("sft", model, image_dataset(), train_iters=2, tp=2, sp=True, **LORA, **flags), tmp_path)
    assert any("vis" in name for name in checkpoints.hf_tensors(tmp_path / "adapter"))
    oracle = Oracle(model, family)
    oracle.model = PeftModel.from_pretrained(oracle.model, tmp_path / "adapter")
    oracle.assert_gives(result.steps[0], result.after)
    Oracle(tmp_path / "model", family).assert_gives(result.steps[0], result.after)
    run_ranks(1, export, model, tmp_path / "adapter", tmp_path / "exported")
    torch.testing.assert_close(stored(tmp_path / "exported"), stored(tmp_path / "model"))


def test_an_adapter_of_the_tower_equals_one_rank_and_its_dropout_keeps_replicas_alike(vision_model, image_dataset):
    config = make_config("sft", vision_model(), image_dataset(), train_iters=2, **LORA, **UNFROZEN)
    split = config.replace(tensor_model_parallel_size=2)
    one = run(config).trace
    assert changed_parts(one) == {"llm", "vit", "aligner"}
    assert_same_run(run(split).trace, one)
    # `run` compares the ranks' copies. The recomputed tower must drop what its first pass did.
    dropping = split.replace(lora_dropout=0.3)
    assert_same_run(run(dropping).trace, run(dropping.replace(vit_gradient_checkpointing=False)).trace)


@pytest.mark.parametrize("flags", [{"freeze_aligner": False, "aligner_lr": 3e-3, "tp": 2}, LORA | UNFROZEN])
def test_a_run_resumes_exactly_and_its_shards_export(vision_model, image_dataset, tmp_path, flags):
    flags = flags | {"train_iters": 2, "lr_warmup_iters": 0, "max_pixels": 256}
    whole, broken = (
        checkpoints.resumable("sft", vision_model(), image_dataset(), tmp_path / name, **flags, save_safetensors=on)
        for name, on in (("whole", True), ("broken", False))
    )
    checkpoints.run(broken, stop_after=1)
    (refusal,) = checkpoints.errors_of(broken.replace(freeze_aligner=True, tensor_model_parallel_size=1))
    assert "was saved with --freeze_aligner false, and cannot resume with true" in refusal
    ends = [checkpoints.run(config) / "checkpoint-2" for config in (broken, whole)]
    checkpoints.assert_identical(*map(checkpoints.stored_tensors, ends))
    assert checkpoints.log(tmp_path / "whole") == checkpoints.log(tmp_path / "broken")
    for end, name in zip(ends, "ab", strict=True):
        run_ranks(1, export, *((vision_model(), end) if "tuner_type" in flags else (end, None)), tmp_path / name)
    checkpoints.assert_identical(stored(tmp_path / "a"), stored(tmp_path / "b"))
    assert stored(tmp_path / "a").keys() == stored(vision_model()).keys()

    processor, model = AutoProcessor.from_pretrained(tmp_path / "a"), Oracle(tmp_path / "a").model
    inputs = processor(text="<image>a", images=[draw_image(tmp_path, 0)], return_tensors="pt")
    assert (inputs["input_ids"] == model.config.image_token_id).sum() == 4
    assert model.generate(**inputs, min_new_tokens=2, max_new_tokens=2).shape[1] == inputs["input_ids"].shape[1] + 2


def test_a_reward_model_is_trained_on_images_and_read_again(vision_model, image_dataset, tmp_path):
    config = checkpoints.resumable("rm", vision_model(), image_dataset("rm"), tmp_path, train_iters=2, **UNFROZEN)
    saved = checkpoints.run(config) / "checkpoint-2"
    source = Setup.prepare(make_config("rm", saved, image_dataset("rm")), 1).source
    assert source.architecture.vision and source.files.read("score.weight").shape == (1, 32)


def test_text_rows_leave_the_tower_unbuilt(vision_model, dataset):
    setup = Setup.prepare(make_config("sft", vision_model(), dataset("sft"), **UNFROZEN), 1)
    assert setup.source.architecture.vision is None and not setup.source.frozen and setup.source.form.untrained
    assert "--freeze_vit false has no effect, because no row has an image." in setup.data.report.warnings


def test_an_adapter_of_the_tower_trains_on_with_text_rows(vision_model, image_dataset, dataset, tmp_path):
    first = run(make_config("sft", vision_model(), image_dataset(), train_iters=1, **LORA, **UNFROZEN), tmp_path).trace
    more = {"tuner_type": "lora", "adapters": [str(tmp_path / "adapter")], "weight_decay": 0.0, "train_iters": 1}
    second = train(make_config("sft", vision_model(), dataset("sft"), **more))
    checkpoints.assert_identical(second.initial, first.weights)
    assert changed_parts(second) == {"llm"}


def test_what_cannot_work_is_refused_before_weights_load(vision_model, tiny_model, image_dataset, dataset, tmp_path):
    def prepared(task="sft", rows=None, **flags):
        return Setup.prepare(make_config(task, vision_model(), rows or image_dataset(task), **flags), 1)

    with pytest.raises(ModelError, match="--ref_model .* cannot read the rows' images: model_type 'llama'"):
        prepared("dpo", ref_model=str(tiny_model())).reference()
    other = shutil.copytree(vision_model(), tmp_path / "other") / "preprocessor_config.json"
    other.write_text(json.dumps(json.loads(other.read_text()) | {"do_image_splitting": False}))
    with pytest.raises(ModelError, match="--teacher_model .* gives an image other tokens"):
        prepared("gkd", teacher_model=str(other.parent)).teacher()
    with pytest.raises(ConfigError, match="--freeze_llm true leaves only a vision tower to train, but no row has"):
        prepared(rows=dataset("sft"), freeze_llm=True)
    with pytest.raises(ConfigError, match="--freeze_llm true leaves nothing to train"):
        prepared(freeze_llm=True)
    with pytest.raises(ConfigError, match="fc1 matches only modules of frozen parts. Add --freeze_vit false"):
        prepared(target_modules=["fc1"], **LORA)
