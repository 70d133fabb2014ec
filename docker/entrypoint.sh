#!/usr/bin/env bash
# Puts every cache on the persistent volume. Then runs its arguments, or else the services that the variables enable:
# sshd (PUBLIC_KEY), JupyterLab (JUPYTER_TOKEN) and training (PACKTRAIN_CONFIG), over NUM_NODES nodes if that is set.
set -euo pipefail

volume=${PACKTRAIN_VOLUME:-/workspace}
address=${PACKTRAIN_LISTEN:-0.0.0.0}
mkdir -p "$volume"
cd "$volume"
export XDG_CACHE_HOME=$PWD/.cache
export HF_HOME=${HF_HOME:-$XDG_CACHE_HOME/huggingface}
export TORCH_EXTENSIONS_DIR=${TORCH_EXTENSIONS_DIR:-$XDG_CACHE_HOME/torch_extensions}
export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$XDG_CACHE_HOME/torchinductor}
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$XDG_CACHE_HOME/triton}

if (($#)); then
  exec "$@"
fi

launch_flags=()
log_file=packtrain.log
if [[ -n ${PACKTRAIN_CONFIG:-} && ${NUM_NODES:-1} != 1 ]]; then
  # RunPod sets both MASTER_ADDR and PRIMARY_ADDR.
  master_address=${MASTER_ADDR:-${PRIMARY_ADDR:-}}
  if [[ -z ${NODE_RANK:-} || -z $master_address ]]; then
    echo "error: NUM_NODES is $NUM_NODES, so NODE_RANK and MASTER_ADDR must be set." >&2
    exit 2
  fi
  launch_flags=(
    "--num_machines=$NUM_NODES" "--machine_rank=$NODE_RANK"
    "--main_process_ip=$master_address" "--main_process_port=${MASTER_PORT:-${PRIMARY_PORT:-29500}}"
  )
  # Nodes can share the volume, so each has its own log file.
  [[ $NODE_RANK == 0 ]] || log_file=packtrain-node$NODE_RANK.log
fi

# These files contain secrets and a network volume does not preserve permissions, so they are stored in /tmp.
private=$(mktemp -d -p /tmp)
services=()
trainer=
stopping=
trap 'kill "${services[@]}" 2>/dev/null || true; rm -rf "$private"' EXIT
trap 'stopping=1; kill -TERM "$trainer" 2>/dev/null || true' TERM INT

start_sshd() {
  local stored_key=$XDG_CACHE_HOME/ssh_host_key
  if [[ -s $stored_key ]]; then
    install -m 600 "$stored_key" "$private/host_key"
  else
    ssh-keygen -q -t ed25519 -N '' -f "$private/host_key"
    install -D -m 600 "$private/host_key" "$stored_key" || true
  fi
  printf '%s\n' "$PUBLIC_KEY" >"$private/authorized_keys"
  {
    (unset TERM SHLVL SSH_CLIENT SSH_CONNECTION SSH_ORIGINAL_COMMAND SSH_TTY && export -p)
    # Run the client's command, as sent by scp or rsync, or else an interactive shell.
    # shellcheck disable=SC2016
    printf 'cd %q && exec bash ${SSH_ORIGINAL_COMMAND:+-c "$SSH_ORIGINAL_COMMAND"}\n' "$PWD"
  } >"$private/session"
  cat >"$private/sshd_config" <<CONFIG
ListenAddress $address:${PACKTRAIN_SSH_PORT:-22}
HostKey $private/host_key
PidFile none
AuthorizedKeysFile $private/authorized_keys
AuthenticationMethods publickey
PermitRootLogin prohibit-password
StrictModes no
ForceCommand bash $private/session
Subsystem sftp /usr/lib/openssh/sftp-server
CONFIG
  mkdir -p /run/sshd 2>/dev/null || true
  /usr/sbin/sshd -D -e -f "$private/sshd_config" &
  services+=($!)
}

if [[ -n ${PUBLIC_KEY:-} && -x /usr/sbin/sshd ]]; then
  start_sshd
fi

# RunPod's templates call the token a password.
export JUPYTER_TOKEN=${JUPYTER_TOKEN:-${JUPYTER_PASSWORD:-}}
if [[ -n $JUPYTER_TOKEN ]] && command -v jupyter-lab >/dev/null; then
  # JupyterLab's log contains the token, so it stays private. Requests through RunPod's proxy have a different origin.
  jupyter-lab --no-browser --allow-root --ip="$address" --port="${PACKTRAIN_JUPYTER_PORT:-8888}" \
    --ServerApp.allow_origin_pat="https://${RUNPOD_POD_ID:-none}-[0-9]+\.proxy\.runpod\.net$" >"$private/jupyter.log" 2>&1 &
  services+=($!)
else
  echo "JupyterLab is not started. It needs JUPYTER_TOKEN, and the runpod image."
fi

status=0
if [[ -n ${PACKTRAIN_CONFIG:-} && -z $stopping ]]; then
  packtrain train "$PACKTRAIN_CONFIG" "${launch_flags[@]}" \
    > >(trap '' TERM INT && tee --append --output-error=warn "$log_file") 2>&1 &
  trainer=$!
  # A signal interrupts `wait`, but the trainer still has to save a checkpoint.
  while kill -0 "$trainer" 2>/dev/null; do
    wait "$trainer" || true
  done
  wait "$trainer" || status=$?
  trainer=
  echo "packtrain ended with status $status."
fi

if [[ -z $stopping ]] && ((${#services[@]})); then
  wait "${services[@]}" || true
fi
# When PID 1 exits, all other processes are killed, so manually started runs must save a checkpoint first.
if (($$ == 1)) && [[ -n $stopping ]]; then
  pkill -TERM --full 'packtrain(\.cli\.| )train' || true
  while pgrep --full 'packtrain(\.cli\.| )train' >/dev/null; do
    sleep 0.2
  done
fi
exit "$status"
