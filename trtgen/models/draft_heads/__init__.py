"""Draft heads: small networks that guess a target model's next tokens from its hidden states."""
