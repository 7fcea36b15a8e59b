from swift_megatron.models.families.llama import ModelFamily

describe = ModelFamily(sliding_window=True, qk_norm=True).describe
