"""What every comparison with TRL's GRPOTrainer sets alike."""

import torch


def plain_sgd_on_cpu(config, folder):
    return {
        # One micro-batch a step, where TRL's denominators are the whole step's as ours always are.
        "per_device_train_batch_size": config.global_batch_size,
        "max_steps": config.train_iters,
        "optim": "sgd",
        "learning_rate": config.lr,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "model_init_kwargs": {"dtype": torch.float32},
        "bf16": False,
        "use_cpu": True,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "output_dir": str(folder),
    }
