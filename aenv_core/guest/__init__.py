"""The host's side of the agent protocol. The agent's sources are in agent/."""
