"""Test AI agents and agent skills."""
