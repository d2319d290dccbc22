"""Extraction of centerlines and diameters from an airway mask. `tracer.Tracer` runs the steps in order."""
