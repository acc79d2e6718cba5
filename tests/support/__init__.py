"""Oracles and inputs that several test modules share."""
