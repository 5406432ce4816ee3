"""Reading users' functions through their jaxprs."""
