"""Networks: functions of parameters and one pattern that mark their pre-activations."""
