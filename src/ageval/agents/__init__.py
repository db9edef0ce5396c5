"""Agents do the work in an attempt. An agent is either our own tool loop or an outside program."""
