"""What the training scripts need besides the algorithm, and the commands that work on their runs."""
