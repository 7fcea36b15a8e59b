from swift_megatron.models.families.llama import ModelFamily

describe = ModelFamily(
    sliding_window=True, moe_block="block_sparse_moe", expert_projections=("w1", "w3", "w2")
).describe
