"""Schedulers and gym environments as ms-swift takes them."""
