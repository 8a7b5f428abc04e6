"""The validator: draw text, ask peers, score the replies, update the scoreboard, report.
Scoring is pure functions of arrays; only the loop and the examiner touch the network."""
