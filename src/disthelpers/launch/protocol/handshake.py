"""How both ends of a TCP connection prove that they know the launch's secret, without sending it.

1. The agent sends a random challenge.
2. The coordinator sends a challenge of its own, and its `proof` for the two.
3. The agent checks that, and sends its own proof.
4. The coordinator checks that, and sends `WELCOME`. Until then it may still drop the caller.

Nothing else is said before both proofs are checked. A pair of pipes needs no handshake.
"""

from __future__ import annotations

import os

# The transport carries the secret to the agent in this variable. The agent removes it at once.
SECRET_VARIABLE = "DISTHELPERS_AGENT_SECRET"

SIZE = 32  # Of a challenge and of a proof, in bytes.
COORDINATOR, AGENT = b"coordinator", b"agent"
SEAL = b"seal"  # Its proof is never sent, and serves as a key.
WELCOME = b"+"
# On pipes, the agent starts with this. Whatever a login script has printed comes before it.
GREETING = b"\0disthelpers agent\0"


def new_secret() -> str:
    return os.urandom(SIZE).hex()


def new_challenge() -> bytes:
    return os.urandom(SIZE)


def proof(secret: str, side: bytes, challenges: bytes) -> bytes:
    """Return one side's proof: HMAC-SHA256 (RFC 2104) of its name and of both challenges.

    ``challenges`` is the agent's, followed by the coordinator's. As no proof is ever valid twice,
    comparing one need not take constant time.
    """
    import hmac  # It loads OpenSSL, which an agent on pipes does without.

    return hmac.digest(os.fsencode(secret), side + challenges, "sha256")
