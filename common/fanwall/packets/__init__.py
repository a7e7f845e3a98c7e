"""Parsing, rewriting and building packets in Python, for the controller and for replay."""
