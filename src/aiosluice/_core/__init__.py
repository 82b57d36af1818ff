"""Limits, meters and the records that pass between the floors. Time is an argument here."""
