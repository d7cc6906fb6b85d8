"""Finds patterns in a graph that Dynamo has captured, and puts fused ops in their place."""
