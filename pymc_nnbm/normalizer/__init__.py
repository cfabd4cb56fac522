"""Estimators of log Z, one per module. Each reports its standard error."""
