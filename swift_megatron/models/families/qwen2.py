from swift_megatron.models.families.llama import ModelFamily

describe = ModelFamily(sliding_window=True, qkv_bias=lambda config: True).describe
