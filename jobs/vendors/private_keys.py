from functools import lru_cache

from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key


# Checking a key takes long, and every webhook loads its integration's settings.
@lru_cache(32)
def rsa_key(pem: str, passphrase: str = "") -> RSAPrivateKey:
    try:
        key = load_pem_private_key(pem.encode(), passphrase.encode() or None)
    except (ValueError, TypeError):
        raise ValueError("The private key is not in PEM form, or its passphrase is wrong") from None
    if not isinstance(key, RSAPrivateKey):
        raise ValueError("The private key must be an RSA key")
    return key
