# shellcheck shell=bash
cryptvmm --api-sock vm.sock &
api() { curl --unix-socket vm.sock -X "$1" "http://localhost$2" -d "$3"; }
example 1
curl --unix-socket vm.sock http://localhost/mmds | grep web1
