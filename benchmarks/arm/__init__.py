"""Estimates for Arm boards, made without one: a model of the pipeline, and instructions counted under emulation."""
