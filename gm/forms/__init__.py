"""Forms: other ways to run a model, checked against the eager one. Only a run with a form imports this."""
