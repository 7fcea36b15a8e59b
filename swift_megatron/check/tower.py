"""The memory that images take on the first stage, beside the tower's weights."""

import math
from collections.abc import Sequence

from swift_megatron.check.parameters import Parameter
from swift_megatron.check.workload import Workload
from swift_megatron.data.cache.store import sample_length
from swift_megatron.models.activations import Activations, Load


def tower_bytes(model: Activations, parameters: Sequence[Parameter], workload: Workload, load: Load) -> float:
    """From the images of the first rows. The tower reads one image at a time."""
    vision, layout, config = model.source.architecture.vision, model.layout, model.config
    if vision is None or not (images := workload.images()):
        return 0
    # It imports torch, which plans without images do without.
    from swift_megatron.models.vision.feature_cache import CACHE_BYTES

    trained = {vision.part_of(each.name) for each in parameters if each.trained}
    (layers, width), inner = vision.tower_shape, vision.family.config.vision_config.intermediate_size
    patches = [sum(vision.family.patches(image)) for image in images]
    largest, usual = max(patches), sum(patches) / len(patches)
    # Elements for each patch: what a layer saves for backward, and what is alive at once if it saves nothing.
    saved_by_layer, alive = 10 * width + 3 * inner, 6 * width + 2 * inner
    if "vit" not in trained:
        kept, working = width * ("aligner" in trained), alive
    elif config.vit_gradient_checkpointing is False:
        kept, working = layers * saved_by_layer, alive
    else:
        kept, working = (layers + 1) * width, saved_by_layer + alive
    # The TP and CP ranks share out a micro-batch's images, and a pipeline holds several micro-batches.
    count = load.largest * len(images) / sum(map(sample_length, workload.first_rows))
    held = largest + usual * (math.ceil(count / (layout.tp * layout.cp)) - 1)
    elements = kept * held * min(layout.pp, load.count) + working * largest
    if model.on_gpu or "vit" in trained:
        return model.itemsize * elements
    # On a CPU a frozen tower's cache lies in the same memory.
    features = sum(image.length for image in images) * model.source.architecture.hidden_size
    cached = sum(patches) * width if "aligner" in trained else features * (1 + vision.family.deepstack)
    scale = len(workload.lengths) / len(workload.first_rows) / (layout.tp * layout.cp)
    return model.itemsize * elements + min(CACHE_BYTES, model.itemsize * cached * scale)
