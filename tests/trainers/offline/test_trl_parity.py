"""Three optimizer steps beside TRL's own trainers, on the same weights and rows."""

import pytest

from tests.support.models import make_rows
from tests.support.training import train
from tests.trainers.offline.runs import config_for, plain_rows, train_each
from tests.trainers.offline.trl_runs import assert_matches_trl, train_with_trl

PAIR_KEYS = ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")
LOGPS = ("logps/chosen", "logps/rejected")
KEYS = {"sft": (), "dpo": PAIR_KEYS + LOGPS, "kto": ("kl", *PAIR_KEYS[:3], *LOGPS)}
KTO_WEIGHTS = {"beta": 0.2, "desirable_weight": 0.7, "undesirable_weight": 1.6}
LOSS_TYPES = {
    # The weights bring the terms to a like size, so that none can hide a fault in another.
    **{"sigmoid_norm": 3.0, "hinge": 0.5, "ipo": 0.03, "robust": 0.9, "exo_pair": 1.1, "nca_pair": 0.8},
    **{"bco_pair": 0.7, "sppo_hard": 0.005, "aot": 1.2, "aot_unpaired": 1.3, "apo_zero": 1.4, "apo_down": 1.5},
    **{"discopop": 0.6, "sft": 0.2},
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("task", ["sft", "dpo", "kto"])
@pytest.mark.parametrize("chat", [True, slow(False)], ids=["chat", "plain"])
def test_three_steps_match_trl(task, chat, bare_policy, reference, tmp_path):
    rows, reference = make_rows(task) if chat else plain_rows(task), None if task == "sft" else reference
    options = KTO_WEIGHTS if task == "kto" else {}
    flags = {"micro_batch_size": 2, "use_chat_template": chat, "ref_model": reference}
    ours = train(config_for(task, bare_policy, rows, tmp_path, **flags, **options))
    assert_matches_trl(ours, train_with_trl(task, bare_policy, rows, reference, **options), KEYS[task])
    assert all(line["kl"] > 0.1 for line in ours.lines if task == "kto")


def dpo_case(model, reference, folder, flags, options=None):
    rows = make_rows("dpo")
    ours = train(
        config_for("dpo", model, rows, folder, ref_model=reference, micro_batch_size=2, train_iters=1, **flags)
    )
    assert_matches_trl(ours, train_with_trl("dpo", model, rows, reference, steps=1, **options or flags), KEYS["dpo"])


@pytest.mark.parametrize("name", [slow(name) for name in LOSS_TYPES])
def test_each_dpo_loss_matches_trl(name, bare_policy, reference, tmp_path):
    smoothed = name in ("robust", "exo_pair", "aot", "aot_unpaired")
    dpo_case(bare_policy, reference, tmp_path, {"loss_type": [name], "label_smoothing": 0.2 * smoothed})


def test_weighted_sum_of_all_dpo_losses_with_a_length_discount_matches_trl(bare_policy, reference, tmp_path):
    flags = {"loss_type": list(LOSS_TYPES), "loss_weights": list(LOSS_TYPES.values())}
    flags |= {"label_smoothing": 0.1, "ld_alpha": 0.4, "discopop_tau": 0.3, "beta": 0.15}
    dpo_case(bare_policy, reference, tmp_path, flags)


@pytest.mark.parametrize(
    ("divergence", "alpha"),
    [slow("forward_kl", 0.5), slow("js_divergence", 0.5), ("alpha_divergence", 0.8), slow("alpha_divergence", 1.0)],
)
def test_dpo_divergences_match_trl(divergence, alpha, bare_policy, reference, tmp_path):
    flags = {"f_divergence_type": divergence, "f_alpha_divergence_coef": alpha}
    dpo_case(bare_policy, reference, tmp_path, flags | {"loss_type": ["sigmoid", "sigmoid_norm", "hinge"]})


def test_rpo_alpha_is_trls_sigmoid_plus_sft(bare_policy, reference, tmp_path):
    options = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.3]}
    dpo_case(bare_policy, reference, tmp_path, {"rpo_alpha": 0.3}, options)


@pytest.mark.slow
def test_apo_zero_unpaired_matches_trl(bare_policy, reference, tmp_path):
    rows = make_rows("kto")
    config = config_for("kto", bare_policy, rows, tmp_path, ref_model=reference, loss_type=["apo_zero_unpaired"])
    theirs = train_with_trl("kto", bare_policy, rows, reference, loss_type="apo_zero_unpaired")
    assert_matches_trl(train(config), theirs, KEYS["kto"][1:])


@pytest.mark.slow
@pytest.mark.parametrize(("task", "extra"), [("cpo", {}), ("simpo", {"simpo_gamma": 0.7})])
def test_cpo_and_simpo_match_trl(task, extra, policy, tmp_path):
    rows, options = plain_rows(task), {"beta": 0.3, "label_smoothing": 0.1, "cpo_alpha": 0.6, **extra}
    ours = train(config_for(task, policy, rows, tmp_path, use_chat_template=False, micro_batch_size=2, **options))
    theirs = train_with_trl(task, policy, rows, loss_type="simpo" if extra else "sigmoid", max_length=512, **options)
    assert_matches_trl(ours, theirs, (*PAIR_KEYS, "nll_loss"))


@pytest.fixture(scope="module")
def inline_cases(bare_policy, reference):
    """Each case's task, rows and flags, and TRL's run in two micro-batches of four."""
    labelled = make_rows("kto")
    # TRL rotates answers within a micro-batch and we within the step. The two agree if all micro-batches end alike.
    labelled = [
        row | {"completion": labelled[3]["completion"]} if i % 4 == 3 else row for i, row in enumerate(labelled)
    ]

    def trl(task, rows, **options):
        return train_with_trl(task, bare_policy, rows, reference, micro_batch=4, **options)

    without_kl = trl("kto", labelled, loss_type="apo_zero_unpaired")
    return {
        "dpo": ("dpo", make_rows("dpo"), {}, trl("dpo", make_rows("dpo"))),
        "kl on": ("kto", labelled, {}, trl("kto", labelled)),
        "kl off": ("kto", labelled, {"calculate_KL": False}, without_kl),
        "kl inferred off": ("kto", labelled, {"loss_type": ["apo_zero_unpaired"]}, without_kl),
    }


@pytest.mark.parametrize("stages", [2, slow(4)])
@pytest.mark.slow
def test_inline_passes_match_trl_across_pipeline_stages(stages, inline_cases, bare_policy, reference, tmp_path):
    common = {"ref_model": reference, "reference_pass": "inline", "micro_batch_size": 4, "pp": stages}
    traces = train_each(
        {
            name: config_for(task, bare_policy, rows, tmp_path, **common, **flags)
            for name, (task, rows, flags, _) in inline_cases.items()
        }
    )
    for name, (*_, theirs) in inline_cases.items():
        assert_matches_trl(traces[name], theirs, ["kl"] * (name == "kl on"))
        assert all((line.get("kl", 0) > 0.1) == (name == "kl on") for line in traces[name].lines)
