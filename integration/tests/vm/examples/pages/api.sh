# shellcheck shell=bash
age-keygen -o key.txt
cryptvmm run --kernel bzImage --api-sock vm.sock --lock-to "$(age-keygen -y key.txt)"
example 1
[ "$(field pages) $(field locked)" = '512 true' ]
example 2
[ "$(field locked)" = false ]
