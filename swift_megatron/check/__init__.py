"""`megatron check`: what a run would do and need, worked out without weights, ranks or Megatron."""
