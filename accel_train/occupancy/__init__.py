"""Scores of occupancy models: IoU, mesh extraction and surface distances."""
