# shellcheck shell=bash
ln -s /usr/bin/redis-check-rdb redis-server
PATH=$PWD:$PATH
example 1
await redis-cli ping
[ "$(field pages redis.sock)" = 1024 ]

mount -t tmpfs tmpfs /usr/local
cp "$PROJECT/process/capi/examples/secret.c" .
example 3
echo secret | LD_LIBRARY_PATH=/usr/local/lib ./a.out
