"""What is done with a trained model: generating, evaluating and exporting."""
