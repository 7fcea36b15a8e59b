"""What a gated delta net does along a sequence: a short convolution, then the delta rule."""
