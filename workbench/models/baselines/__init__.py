"""The networks that the papers compare with. Each maps clips (batch, frame, 64, 64) to (batch, part, channel)."""
