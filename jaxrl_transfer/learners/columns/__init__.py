"""RWT Q-learning on the columns of logs, behind `fit`. It is NumPy alone, so nothing compiles."""
