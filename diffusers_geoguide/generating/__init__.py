"""Labelled data sets, drawn from a guided pipeline."""
