#!/bin/sh
# An age plugin that protects nothing: its stanza is the file key. It notes each call beside itself.
set -eu
echo "$1" >>"${0%/*}/calls"
key=
while read -r line; do
    case $line in
    "-> wrap-file-key" | "-> recipient-stanza 0 toy") read -r key ;;
    "-> done") break ;;
    esac
done
read -r _
case $1 in
*=recipient-v1) reply="recipient-stanza 0 toy" ;;
*) reply="file-key 0" ;;
esac
if [ -n "$key" ]; then
    printf -- '-> %s\n%s\n' "$reply" "$key"
    read -r _
    read -r _
fi
printf -- '-> done\n\n'
