"""From files to samples: reading, tokenizing, the token cache and the sampler."""
