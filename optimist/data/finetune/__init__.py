"""From rows of examples to tokenized samples with their targets."""
