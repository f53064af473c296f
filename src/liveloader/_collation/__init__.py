"""Collate functions for samples that differ in length."""
