"""What the training loop minimizes, one file for each kind of net."""
