"""The gated delta rule, for recurrent layers."""
